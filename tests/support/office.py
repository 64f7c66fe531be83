"""Small Word files and other zip archives, written by hand."""

import io
import zipfile

_NAMESPACES = " ".join(f'xmlns:{prefix}="urn:{prefix}"' for prefix in ("w", "r", "m", "mc", "c", "a"))


def zip_of(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as out:
        for name, content in files.items():
            out.writestr(name, content)
    return archive.getvalue()


def files_in(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def relationships(**targets):
    """Each kind of relationship is also its id."""
    each = (f'<Relationship Id="{kind}" Type="urn:/{kind}" Target="{target}"/>' for kind, target in targets.items())
    return f"<Relationships>{''.join(each)}</Relationships>"


def docx_of(body, **parts):
    files = {f"word/{kind}.xml": f"<w:{kind} {_NAMESPACES}>{xml}</w:{kind}>" for kind, xml in parts.items()}
    return zip_of(
        {
            "_rels/.rels": relationships(officeDocument="word/document.xml"),
            "word/document.xml": f"<w:document {_NAMESPACES}><w:body>{body}</w:body></w:document>",
            "word/_rels/document.xml.rels": relationships(**{kind: f"{kind}.xml" for kind in parts}),
            **files,
        }
    )


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(content, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{content if content.startswith('<') else run(content)}</w:p>"
