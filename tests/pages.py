import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
GUIDE, REFERENCE = ROOT / "docs" / "guide", ROOT / "docs" / "reference"


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def accuracy_in(text):
    return float(re.search(r"Test accuracy: ([\d.]+)", text)[1])
