"""First names, for the lesson in which the model must find a name earlier in the chat and copy it.

Given a few hundred names, a model learns them by heart and fails on the next one. Given a new name in every chat, it
can only learn to copy, as an induction head does (Olsson et al. 2022, arXiv:2209.11895). So most names are made up.
"""

import random
from collections.abc import Sequence

# The report asks about these, and no chat has them.
HELD_OUT = """
    Tove Aaliyah Abel Adrian Agnes Aiko Alba Alfred Amara Anders Anita Arjun Astrid Beatrix Bianca Boris Bruno Camila
    Carmen Cedric Chloe Colin Dalia Darius Declan Diego Dora Edith Elias Elsa Emeka Enzo Esther Farah Felix Fiona Freya
    Gavin Gemma Goran Greta Hamza Hazel Hector Hiro Hugo Imani Ingrid Irene Isaac Ivan Jamal Jasper Joanna Jorge Judith
    Kamal Karin Keira Kenji Lars Leila Leon Lina Lucia Magnus Malik Marta Mateo Maya Milan Nadia Naomi Nikhil Noah Nora
    Olga Omar Oscar Pablo Petra Priya Rafael Rania Rohan Rosa Sanjay Selma Simon Sofia Stefan Tariq Tessa Tomas Uma Vera
    Victor Wanda Yusuf Zara
""".split()
_TAUGHT = """
    Aaron Abdul Ada Adam Ahmed Aisha Akira Alan Albert Alex Ali Alice Alma Amanda Amelia Amir Amy Ana Andrea Andrew
    Angela Anna Anton Arthur Asha Ava Axel Barbara Bella Ben Bernard Beth Bill Bob Bonnie Brenda Brian Carl Carlos Carol
    Cecilia Charles Chen Chris Cindy Claire Clara Connor Craig Daisy Dan Daniel David Deepa Denise Derek Diana Dmitri
    Donna Dylan Eddie Edward Elena Eli Ella Emil Emily Emma Eric Erin Ethan Eva Fatima Fernando Finn Flora Frank Fred
    Gabriel Gary George Gina Gloria Grace Greg Gustav Hana Hannah Hans Harry Hassan Heidi Helen Henry Holly Ian Ibrahim
    Ida Igor Ines Iris Isabel Jack Jacob Jade James Jan Jane Jason Javier Jean Jenny Jess Jim Joe John Jonas Jose Juan
    Julia June Kai Kate Keith Kelly Ken Kevin Kim Kiran Kofi Kyle Laura Lee Lena Leo Liam Lily Linda Lisa Logan Louis
    Lucas Lucy Luis Luke Marco Maria Mark Martin Mary Matt Max Megan Mei Mia Michael Miguel Mike Min Miriam Mohammed
    Molly Monica Nancy Natalia Nathan Neil Nick Nicole Nina Nils Oliver Olivia Otto Owen Paolo Patrick Paul Pedro Peter
    Philip Pia Quentin Quinn Rachel Raj Ravi Ray Rebecca Richard Rita Robert Robin Roger Rose Ruth Ryan Sally Sam Samir
    Sandra Sara Scott Sean Sergei Shira Sonia Sophie Stella Steve Susan Sven Tanya Tara Ted Theo Thomas Tim Tina Tom
    Tony Ulla Ursula Valerie Vanessa Vikram Vincent Viola Walter Wei Wendy Will Xavier Ximena Yan Yasmin Yuki Yuri Zach
    Zainab Zoe
""".split()
_CONSONANTS = [*"bcdfghjklmnprstvwyzlmnrst", "", "ch", "sh", "th", "st", "br", "dr", "fr", "gr", "tr", "ll", "nd"]
_VOWELS = [*"aaaeeiioou", "y", "ia", "ie", "ai", "ea", "ou"]


def to_teach(rng: random.Random, words: Sequence[str]) -> str:
    """A real name, two halves of real ones, random syllables, or one of `words`. It is never a held-out name."""
    first, second = rng.sample(_TAUGHT, 2)
    spliced = first[: rng.randint(1, 4)] + second[-rng.randint(2, 4) :]
    syllables = "".join(rng.choice(_CONSONANTS) + rng.choice(_VOWELS) for _ in range(rng.randint(2, 3)))
    syllables += rng.choice(["", rng.choice(_CONSONANTS)])
    name = rng.choices([first, spliced, syllables, rng.choice(words)[:8]], weights=[1, 3, 3, 3])[0].capitalize()
    return to_teach(rng, words) if name in HELD_OUT else name
