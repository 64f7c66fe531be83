"""Reads the pictures, charts, diagrams and shapes that Word and Excel files hold alike."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from llamaserve.documents.document import labelled, table_row
from llamaserve.documents.office.package import Part


def read_drawing(
    element: Element, part: Part, read_text_box: Callable[[Element], str], description: str = ""
) -> Iterator[str]:
    """Yields a labelled text for each thing in a drawing. Pictures and embedded files are counted as left out."""
    for child in element:
        match child.tag:
            case "Fallback":  # repeats the `Choice` before it, for older programs
                pass
            case "docPr":
                description = child.get("descr", "")
            case "txbxContent" | "txBody" | "textpath":
                text = child.get("string") or read_text_box(child)
                if text.strip():
                    yield labelled("Text box", text)
            case "chart":
                yield labelled("Chart", "\n".join(_chart_lines(part.part(child.attrib["id"]).root)))
            case "relIds":
                yield labelled("Diagram", paragraphs(part.part(child.attrib["dm"]).root))
            case "OLEObject":
                part.package.left_out["embedded file"] += 1
                yield labelled("Embedded file")
            case "pic" | "imagedata":
                part.package.left_out["picture"] += 1
                own = child.find(".//cNvPr[@descr]")
                yield labelled("Picture", description or ("" if own is None else own.attrib["descr"]))
            case _:
                yield from read_drawing(child, part, read_text_box, description)


def paragraphs(element: Element) -> str:
    """Returns the text of a shape or a diagram."""
    return "\n".join(filter(None, map(run_text, element.iter("p"))))


def run_text(element: Element) -> str:
    return "".join("\n" if each.tag == "br" else each.text or "" for each in element.iter() if each.tag in ("t", "br"))


def _chart_lines(chart: Element) -> Iterator[str]:
    """Yields a chart's titles, and then its values as a table with a row for each series."""
    yield paragraphs(chart)
    shown = None
    for series in chart.iter("ser"):
        categories = _points(series, "cat") or _points(series, "xVal")
        if categories and categories != shown:
            shown = categories
            yield table_row(["", *categories])
        yield table_row([" ".join(_points(series, "tx")), *(_points(series, "val") or _points(series, "yVal"))])


def _points(series: Element, name: str) -> list[str]:
    """Returns one of a series' lists of values, in which a missing point is empty."""
    points = {int(point.attrib["idx"]): point.findtext("v", "") for point in series.iterfind(f"{name}//pt")}
    return [points.get(index, "") for index in range(max(points, default=-1) + 1)]
