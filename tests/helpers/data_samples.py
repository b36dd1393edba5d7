"""Small data sets whose every pixel and latent a test can work out again."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

OBJECTS = ["02691156/a", "02691156/b", "02691156/c", "04379243/d", "04379243/e"]
OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def picture(number, view, size=(16, 16)):
    coarse = np.random.default_rng([number, view]).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def latent(number, view, length=7):
    return np.random.default_rng([number, view, 1]).uniform(-np.pi / 2, np.pi / 2, length)


def write_layout(root, objects=OBJECTS, views=3, size=16, length=7):
    for number, name in enumerate(objects):
        (root / name).mkdir(parents=True)
        for view in range(views):
            picture(number, view, (size, size)).save(root / name / f"image_{view}.jpg")
            np.save(root / name / f"latent_{view}.npy", latent(number, view, length))
    return root


def write_split(root, split, names, labels=None):
    np.save(root / f"{split}_images.npy", [f"/{name}/" for name in names])
    if labels is not None:
        np.save(root / f"{split}_labels.npy", labels)


def write_photographs(root):
    """Objects with one, two and three views, in several formats and shapes."""
    files = ["mug/1.JPG", "mug/2.png", "mug/10.jpg", "café pot/a.webp", "café pot/b.jpg", "thing/only.tiff"]
    rows = ["file,object,label,azimuth,elevation"]
    for number, file in enumerate(files):
        name = file.split("/")[0]
        (root / name).mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x0112] = 6 if file.endswith("b.jpg") else 1
        picture(number, 0, (24, 16) if number % 2 else (20, 20)).save(root / file, exif=exif)
        rows.append(f"{file},{name},{'' if name == 'thing' else name[-3:]},{40 * number},20")
    (root / "views.csv").write_text("\n".join(rows), encoding="utf-8")
    return root


def workbook(*sheets, hidden=()):
    """An .xlsx file with a sheet for each comma-separated text. What looks like a number is stored as one."""

    def cell(text):
        is_number = text.lstrip("-").replace(".", "", 1).isdigit()
        return f"<c><v>{text}</v></c>" if is_number else f'<c t="inlineStr"><is><t>{text}</t></is></c>'

    content, listed, links = io.BytesIO(), "", ""
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for n, text in enumerate(sheets):
            rows = "".join(f"<row>{''.join(map(cell, line.split(',')))}</row>" for line in text.splitlines())
            archive.writestr(f"xl/worksheets/{n}.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>")
            listed += f'<sheet name="{n}" state="{"hidden" if n in hidden else "visible"}" r:id="s{n}"/>'
            links += f'<Relationship Id="s{n}" Type="{OFFICE}/worksheet" Target="worksheets/{n}.xml"/>'
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{OFFICE}"><sheets>{listed}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        link = f'<Relationship Id="w" Type="{OFFICE}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
    return content.getvalue()


def members_of(root, prefix="set/"):
    """Shuffled, as nothing promises an archive's order."""
    files = sorted(path for path in root.rglob("*") if path.is_file())
    order = np.random.default_rng(0).permutation(len(files))
    return [(prefix + files[k].relative_to(root).as_posix(), files[k].read_bytes()) for k in order]


def write_archive(path, members):
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def assert_same_views(found, expected):
    assert (list(found.names), list(found.classes)) == (list(expected.names), list(expected.classes))
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_array_equal(found.view_counts, expected.view_counts)
    for index in range(len(expected)):
        a, b = found.read(index), expected.read(index)
        np.testing.assert_array_equal(a.images, b.images)
        np.testing.assert_allclose(a.rotations, b.rotations, atol=1e-6)
        np.testing.assert_array_equal(a.latents, b.latents)
