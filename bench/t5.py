"""T5 beside transformers, and a made-up task to fine-tune it on.

    python -m bench.t5 speed google-t5/t5-small google/flan-t5-small    # the same logits and text, and how fast
    python -m bench.t5 sensors > sensors.csv                            # for `extras.t5 finetune --chats`

A plant's sensors have cryptic tags and hurried descriptions. The task is to name the thing and the property that each
one measures, in a fixed vocabulary. It is generated here, so no pretrained model can have seen it.
"""

from __future__ import annotations

import random
from typing import Any

import torch

import sample
from bench.speed import _race
from extras.shared.mesh import Mesh
from extras.t5 import Pretrained
from support.cli import arguments
from support.cli.console import need, run_script, show

_PROMPTS = [
    "translate English to German: The weather is fine today, so we will walk to the old market and buy some fruit.",
    "summarize: "
    + "The river rose through the night. By morning the lower town was under water, and the school had become a "
    "shelter. Farmers moved their cattle to the hills, and the railway stayed closed for a week. " * 6,
]
_THINGS = {  # the name to learn: its letters in a tag, and what a description may call it
    "CoolingPump": ("CWP", ["cooling water pump", "CW pump", "cool. wtr pp"]),
    "FuelPump": ("FOP", ["fuel oil pump", "FO pump", "f.o. supply pp"]),
    "MainEngine": ("ME", ["main engine", "M/E", "propulsion eng"]),
    "Generator": ("DG", ["diesel generator", "genset", "aux engine"]),
    "Boiler": ("BLR", ["boiler", "steam plant", "aux blr"]),
    "Compressor": ("AC", ["air compressor", "air comp", "start air unit"]),
    "Fan": ("VF", ["vent fan", "blower", "supply fan"]),
    "Separator": ("PUR", ["purifier", "centrifuge", "oil sep"]),
}
_PROPERTIES = {
    "Temperature": ("TT", ["temp", "temperature", "deg C"]),
    "Pressure": ("PT", ["press", "pressure", "bar"]),
    "Speed": ("ST", ["rpm", "speed", "revs"]),
    "Current": ("IT", ["amps", "current", "motor load A"]),
    "Vibration": ("VT", ["vib", "vibration", "mm/s"]),
    "Runtime": ("KQ", ["run hrs", "running hours", "hour meter"]),
}


def _sensors(count: int) -> list[tuple[str, str]]:
    """Distinct rows like ("DG3_TT417 genset no.3 deg C", "Generator 3 / Temperature")."""
    rng, rows = random.Random(0), dict[str, str]()
    while len(rows) < count:
        thing, measured, unit = rng.choice(list(_THINGS)), rng.choice(list(_PROPERTIES)), rng.randint(1, 9)
        (letters, names), (code, words) = _THINGS[thing], _PROPERTIES[measured]
        called = rng.choice(["{} {}", "{} no.{}", "{} #{}"]).format(rng.choice(names), unit)
        description = rng.choice(["{0} {1}", "{1}, {0}"]).format(called, rng.choice(words))
        rows[f"{letters}{unit}_{code}{rng.randint(100, 999)} {description}"] = f"{thing} {unit} / {measured}"
    return list(rows.items())


@torch.no_grad()
def _compare(ours: Pretrained, theirs: Any, prompt: str) -> str:
    """Both write exactly 48 greedy tokens, so that a short reply does not decide the race."""
    ids = ours.encode(prompt)
    source, mask = ours.mesh.padded([ids])
    greedy = sample.Sampling(max_tokens=48, min_tokens=48, temperature=0)
    options = {"attention_mask": mask, "min_new_tokens": 48, "max_new_tokens": 48, "do_sample": False}
    written = theirs.generate(source, **options)
    same = ours.generate([ids], greedy)[0] == ours.decode(written[0].tolist())
    gap = (ours.model(source, mask, written) - theirs(source, mask, written).logits).abs().max()
    rivals = {"ours": lambda: ours.generate([ids], greedy), "theirs": lambda: theirs.generate(source, **options)}
    seconds = _race(5, ours.mesh, **rivals)
    speed = f"{48 / seconds['ours']:.0f} tokens/s, {seconds['theirs'] / seconds['ours']:.2f} times transformers"
    return f"prompt of {len(ids)}: {speed}; logits within {gap:.0e}; {'the same' if same else 'ANOTHER'} text"


def _main() -> None:
    parser = arguments.Parser(__doc__)
    parser.add_argument("what", choices=["speed", "sensors"])
    parser.add_argument("models", nargs="*", default=["google-t5/t5-small", "google/flan-t5-small"], help="for speed")
    args = parser.parse_args()
    if args.what == "sensors":
        return show("\n".join(["input,output", *(f'"{tag}",{label}' for tag, label in _sensors(2000))]))
    mesh = Mesh()
    show(f"torch {torch.__version__} on {mesh}, {torch.get_num_threads()} threads")
    for name in args.models:
        ours = Pretrained(name, mesh)
        theirs = need("transformers").T5ForConditionalGeneration.from_pretrained(name).to(mesh.device)
        for prompt in _PROMPTS:
            show(f"{name}, {_compare(ours, theirs, prompt)}")


if __name__ == "__main__":
    run_script(_main)
