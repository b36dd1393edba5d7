"""The card of a model that came without one."""

import html
import re

from capsie_hub.config import ModelConfig

FRONT_MATTER = (
    "---\nlibrary_name: capsie\npipeline_tag: image-feature-extraction\ntags: [capsules, equivariance]\n---\n"
)


def as_text(value: object) -> str:
    """A name or label made safe for one line or table cell of Markdown."""
    line = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"([\\`*_\[\]|#!])", r"\\\1", line)


def default_card(config: ModelConfig, name: str) -> str:
    settings = "\n".join(f"| `{key}` | {as_text(value)} |" for key, value in config.to_dict().items())
    return (
        f"{FRONT_MATTER}\n# {as_text(name)}\n\nA model for `CapsIE.from_pretrained`. "
        f"How its weights were trained is not recorded.\n\n| Setting | Value |\n|---|---|\n{settings}\n"
    )
