"""Questions that the model cannot answer, for the lesson in which it learns to say so.

A model replies in the manner of its chats, whatever it is asked. If every chat has an answer, it makes one up. So some
chats ask nonsense, which is varied enough that the simplest rule to learn is "anything else gets I don't know".
"""

import random
from collections.abc import Sequence

REPLY = "I don't know."
_OPENERS = "What What What Who Where When Why How How Which Can Is Do Are Tell Write Give I My what how".split()
_SMALL_WORDS = "is is are do does the the a of in to I you me my for and it have many".split()

# The report asks these. No chat has them, and they are not made as the nonsense is.
HELD_OUT = """\
What is the capital of France?
Who painted the Mona Lisa?
How far away is the moon?
Why is the sky blue?
When did the Roman Empire fall?
Where do penguins live?
How do I bake sourdough bread?
What is the tallest mountain in Africa?
Can you recommend a good film?
Will it rain tomorrow?
Which planet has the most moons?
How many legs does a spider have?
What does a giraffe eat?
Tell me a joke about cats.
Write a poem about the sea.
Is coffee bad for my heart?
What time is it in Tokyo?
Who won the last World Cup?
Translate good night into Spanish.
What should I cook tonight?
How does a refrigerator work?
Are whales fish?
What is my dog thinking?
Explain the theory of relativity.
Do vaccines have side effects?
What happened in 1969?
Name three rivers in Asia.
How much does a new bicycle cost?
My laptop will not turn on. Any ideas?
What language is spoken in Brazil?
Should I rent or buy a house?
Who invented the telephone?
How long should I boil an egg?
What are the rules of chess?
Where can I find cheap flights?
Why do leaves change colour in autumn?
I have a headache. What can I take?
Describe the water cycle.
What is love?
Does the sun go round the earth?
whats the best pizza topping
How old is the universe?
Summarise the plot of Hamlet.
Which is heavier, gold or silver?
Could you plan a weekend in Lisbon?
What is the boiling point of water?
Did dinosaurs have feathers?
Give me some tips for a job interview.
When is the next full moon?
how do you tie a tie""".splitlines()


def nonsense(rng: random.Random, words: Sequence[str]) -> str:
    """Something with the look of a question, such as "Why is the socket of Buffer?"."""
    parts = [rng.choice(_OPENERS) if rng.random() < 0.8 else rng.choice(words).capitalize()]
    for place in range(rng.randint(2, 7)):
        word = rng.choice(words)
        is_small = rng.random() < (0.7 if place == 0 else 0.4)
        parts.append(rng.choice(_SMALL_WORDS) if is_small else rng.choice([word, word, word, word.capitalize()]))
    if rng.random() < 0.15:  # or else anything with a number in it would be taken for a sum
        parts.insert(rng.randint(1, len(parts)), str(rng.randrange(10 ** rng.randint(1, 4))))
    return " ".join(parts) + rng.choice(["?", "?", "?", ".", ""])
