"""`capsie demo`."""

from itertools import count
from pathlib import Path

from capsie_hub.commands.pose import POSE_MODEL
from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import refuse_existing

SHOWN = 3  # retrieved views in a row
ASKED_DEGREES = 70  # a turn that is plain to see


def demo(
    *,
    pose: bool = False,
    track: bool = False,
    model: str | None = None,
    out: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Turn the poses of sample objects by a rotation, retrieve the nearest of their 50 views, and draw the result.

    Args:
        pose: Instead, estimate the pose of a sample mesh in a rendered picture. This needs the mesh extra.
        track: Instead, follow that mesh through a rendered video, and write an animation.
        model: A zoo name, a folder or a Hub id. By default capsie-32, or capsie-dino with --pose and --track.
        out: The picture to write; by default capsie-demo.png (.gif with --track), or the next free name like it.
        overwrite: Replace that picture if it exists.
    """
    suffixes = (".gif", ".png", ".webp") if track else (".png", ".jpg", ".jpeg", ".webp")
    names = (Path(f"capsie-demo{f'-{number}' if number > 1 else ''}{suffixes[0]}") for number in count(1))
    out = out or next(name for name in names if overwrite or not name.exists())
    if out.suffix.lower() not in ("", *suffixes):
        raise CapsIEError(f"--out is {out}; its name must end in {suffixes[0]}, {suffixes[1]} or .webp.")
    if not overwrite:
        refuse_existing(out)
    if pose or track:
        from capsie_hub.commands.pose.demo import pose_demo

        pose_demo(model or POSE_MODEL, out, track=track, overwrite=overwrite)
    else:
        _retrieval_demo(model or "capsie-32", out, overwrite=overwrite)


def _retrieval_demo(model: str, out: Path, *, overwrite: bool) -> None:
    import torch

    from capsie_hub.commands.bulk import write_picture
    from capsie_hub.gallery import Gallery
    from capsie_hub.images.sheet import Cell, contact_sheet
    from capsie_hub.model import CapsIE
    from capsie_hub.rotations import angle_between, relative
    from capsie_hub.samples import load_samples

    loaded = CapsIE.from_pretrained(model)
    rows: list[list[Cell]] = []
    places = []
    for name, sample in load_samples().items():
        rotations = torch.from_numpy(sample.rotations)
        turns = relative(rotations[0], rotations, loaded.config.frame)
        hits = Gallery(loaded, sample.images).search(sample.images[0], rotation=turns, k=len(turns))
        ranks = (hits.indices == torch.arange(len(turns)).unsqueeze(1)).nonzero()[:, 1] + 1
        places.append(ranks[1:])  # the query's own view would be a free hit

        angles = angle_between(rotations[0], rotations)
        # A typical request, neither the best nor the worst: one whose right view has this object's median rank.
        asked = int((angles - ASKED_DEGREES).abs().masked_fill(ranks != places[-1].median(), torch.inf).argmin())
        axis = ", ".join(f"{value:.1f}" for value in torch.nn.functional.normalize(turns[asked, :3], dim=0))
        request = f"{angles[asked]:.0f} deg about\n({axis})"
        row: list[Cell] = [(sample.images[0], name), (sample.images[asked], request)]
        for view in hits.indices[asked, :SHOWN].tolist():
            error = angle_between(rotations[view], rotations[asked])
            row.append((sample.images[view], "the right view" if view == asked else f"{error:.0f} deg off"))
        rows.append(row)

    headings = ["query", "requested rotation", *(f"retrieved {place}" for place in range(1, SHOWN + 1))]
    write_picture(out, contact_sheet(rows, headings=headings), overwrite=overwrite)
    found, views = torch.cat(places), len(places[0]) + 1
    print(f"{loaded.name} on {len(rows)} sample objects: {len(found)} requested rotations, each among {views} views.")
    for k in (1, 5):
        print(f"The right view is in the top {k}: {(found <= k).float().mean():.0%} (chance {k / views:.0%})")
    print(f"Wrote {out}, which shows a request of median rank for each object.")
