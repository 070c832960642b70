"""First names for the speakers, with each split's own."""

import random

from datamodules.splits import Split
from datamodules.tom.scene import NAMES, Scene, rename_speakers

_POOL = """
Aaron Abby Ada Adam Ahmed Aisha Alan Alex Ali Alice Amir Amy Ana Andre Andy Angela Anil Anna Arjun Arthur Asha Ava
Barry Bella Ben Beth Bianca Bill Bo Bob Boris Brian Bruce Bruno Cara Carl Carlos Carmen Carol Chen Chloe Chris Clara
Colin Craig Daisy Dan Dana Daniel David Dean Diana Diego Dina Donna Dora Dylan Eddie Elena Eli Ella Emil Emily Emma Eric
Erin Ethan Eva Farah Fatima Felix Fiona Frank Fred Gabe Gary George Gina Grace Greg Greta Hana Hannah Harry Hassan Heidi
Helen Henry Hiro Holly Hugo Ian Ida Igor Imran Ines Irene Iris Isaac Ivan Ivy Jack Jacob Jade Jake Jamal James Jane
Jason Jenny Jess Jill Jim Joan Joe John Jorge Jose Josh Juan Judy Julia Kai Karen Karl Kate Keith Ken Kenji Kevin Kim
Kofi Kyle Lara Lars Laura Leah Lee Leila Lena Leo Liam Lily Linda Lisa Liz Lola Louis Lucas Lucy Luis Luke Marco Maria
Mario Marta Martin Mary Matt Max Maya Megan Mei Mia Mike Milo Mina Mira Molly Mona Nadia Nancy Naomi Nate Neil Nick Nina
Noah Nora Olga Oliver Olivia Omar Oscar Otto Owen Pablo Pam Paul Paula Pedro Peter Phil Priya Rachel Raj Ralph Ravi Ray
Rita Robin Rosa Roy Ruby Ruth Ryan Sally Sam Sana Sara Scott Sean Simon Sofia Sonia Stan Stella Steve Sue Susan Sven
Tara Tariq Ted Tess Theo Tim Tina Toby Tom Tony Uma Vera Victor Vince Walter Wei Wendy Xavier Yara Yuki Yusuf Zack Zoe
""".split()  # noqa: SIM905

SPLIT_NAMES: dict[Split, list[str]] = {
    "train": [name for index, name in enumerate(_POOL) if index % 6 not in (0, 5)],
    "val": _POOL[0::6],
    "test": _POOL[5::6],
}


def draw_names(conversation: list[Scene], seed: int) -> list[Scene]:
    """Return a conversation between Alice and Bob with two of the training names in their place."""
    drawn = random.Random(f"{seed}/{conversation[0].conversation}").sample(SPLIT_NAMES["train"], len(NAMES))
    return [rename_speakers(scene, dict(zip(NAMES, drawn, strict=True))) for scene in conversation]
