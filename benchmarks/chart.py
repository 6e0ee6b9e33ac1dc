"""Draws the table of speeds in docs/performance.md as docs/performance.svg."""

import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
COLOURS = {"torchberry": "#b0255f", "llama.cpp": "#7d8896", "OpenVINO GenAI": "#c3cad3"}
ROW = re.compile(r"^\| (\d+M, [^|]+) \| ([A-Z]+) \|" + r" ([\d,]+)[^|]* \|" * len(COLOURS), re.M)
MARGIN, TOP, COLUMN, BAR, LONGEST, BAND = 110, 66, 250, 15, 195, 62


def main() -> None:
    speeds: dict[str, dict[str, list[int]]] = {}
    for model, workload, *cells in ROW.findall(PAGE.read_text()):
        speeds.setdefault(workload, {})[model] = [int(cell.replace(",", "")) for cell in cells]
    width, height = MARGIN + COLUMN * len(speeds), TOP + BAND * len(speeds["SOLO"])
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        *_shapes(speeds),
        "</svg>\n",
    ]
    PAGE.with_suffix(".svg").write_text("\n".join(lines))


def _shapes(speeds: dict[str, dict[str, list[int]]]) -> Iterator[str]:
    for place, (name, colour) in enumerate(COLOURS.items()):
        yield _bar(MARGIN + 120 * place, 12, BAR, colour, name)
    for band, model in enumerate(speeds["SOLO"]):
        yield f'<text x="10" y="{TOP + BAND * band + 27}">{model}</text>'
    for column, (workload, models) in enumerate(speeds.items()):
        x, most = MARGIN + COLUMN * column, max(map(max, models.values()))
        yield f'<text x="{x}" y="{TOP - 12}" font-weight="bold">{workload}, tokens/s</text>'
        for band, row in enumerate(models.values()):
            for place, (speed, colour) in enumerate(zip(row, COLOURS.values(), strict=True)):
                y = TOP + BAND * band + (BAR + 1) * place
                yield _bar(x, y, round(LONGEST * speed / most), colour, f"{speed:,}")


def _bar(x: int, y: int, length: int, colour: str, label: str) -> str:
    return (
        f'<rect x="{x}" y="{y}" width="{length}" height="{BAR}" fill="{colour}"/>'
        f'<text x="{x + length + 5}" y="{y + 12}">{label}</text>'
    )


if __name__ == "__main__":
    main()
