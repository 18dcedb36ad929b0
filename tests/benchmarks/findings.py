"""How often each cell of docs/findings.md triggers its finding."""

import sys
from pathlib import Path

from common import arguments, row, table

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import Kernel, finding_cells


def main():
    runs, (setup, cells) = arguments(__doc__, runs=5).runs, finding_cells()
    table("finding", "triggered")
    with Kernel() as kernel:
        kernel.run(setup).check()
        for code, cell in cells.items():
            replies = [kernel.run(cell).check() for _ in range(runs)]
            found = sum(f" {code}" in "".join(reply.shown + reply.values) for reply in replies)
            row(f"`{code}`", f"{found} of {runs}")


if __name__ == "__main__":
    main()
