"""Prompts for a real T5, and a generated task that no pretrained model can have seen: naming a plant's sensors."""

import random

PROMPTS = [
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


def sensors(count: int) -> list[tuple[str, str]]:
    """Distinct rows like ("DG3_TT417 genset no.3 deg C", "Generator 3 / Temperature")."""
    rng, rows = random.Random(0), dict[str, str]()
    while len(rows) < count:
        thing, measured, unit = rng.choice(list(_THINGS)), rng.choice(list(_PROPERTIES)), rng.randint(1, 9)
        (letters, names), (code, words) = _THINGS[thing], _PROPERTIES[measured]
        called = rng.choice(["{} {}", "{} no.{}", "{} #{}"]).format(rng.choice(names), unit)
        description = rng.choice(["{0} {1}", "{1}, {0}"]).format(called, rng.choice(words))
        rows[f"{letters}{unit}_{code}{rng.randint(100, 999)} {description}"] = f"{thing} {unit} / {measured}"
    return list(rows.items())
