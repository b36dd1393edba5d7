"""A bundled model's card, from the record of its training and its scores."""

from typing import Any

from capsie_hub.store.card import FRONT_MATTER, as_text
from capsie_train.evaluation.report import METRICS, format_figure, format_table
from capsie_train.recipes import RECIPES

BASELINE = "timm:resnet18.a1_in1k"
GALLERY_VIEW = "066-027"
TASK_TITLES = {
    "retrieval": "Meshes: view retrieval",
    "relative-rotation": "Meshes: `relative_rotation`",
    "identity/embedding": "Meshes: identity by `embed`",
    "identity/activations": "Meshes: identity by `activations`",
    "classification/embedding": "Meshes: linear classification",
    "capsules": "Meshes: activations",
    "photographs/retrieval": "ETH-80: view retrieval",
    "photographs/relative-rotation": "ETH-80: `relative_rotation`",
    "photographs/identity/embedding": "ETH-80: one-shot identity by `embed`",
    "photographs/identity/activations": "ETH-80: one-shot identity by `activations`",
}
TASKS = list(TASK_TITLES)
ALL_SOURCES_TASKS = ["retrieval", "identity/activations", "capsules"]
IDENTITY = "photographs/identity/embedding"


def recipe_name(recipe: dict[str, Any]) -> str:
    return "zoo-long" if recipe.get("follows") else "zoo"


def model_card(name: str, record: dict[str, Any]) -> str:
    recipe, results = record["recipe"], record["results"][name]
    config, weights = recipe["model"], recipe["objective"]
    capsules, size, kernel = name.removeprefix("capsie-"), config["image_size"], config["primary_kernel"]
    objects, views, steps = recipe["objects_per_step"], recipe["views_per_object"], recipe["steps"]
    held_out, photographs = results["sets"]["val"], results["sets"]["photographs"]
    creators = "\n".join(
        f"- **{as_text(library)}:** {as_text(', '.join(names))}" for library, names in record["creators"].items()
    )
    scores, meshes, mixed = results["scores"], record["objects"], record["all_sources"][name]
    start = f"timm's `{config['encoder']}.{recipe['encoder_weights']}`, with {', '.join(recipe['frozen'])} frozen"
    timed, stages = "It", ""
    if follows := recipe.get("follows"):
        first = RECIPES[follows]
        start = f"The encoder of the first stage, itself from {start} in both"
        timed = "The second stage"
        stages = (
            f"The command first trains the recipe `{follows}`, for {first.steps:,} steps of {first.objects_per_step} "
            f"objects x {first.views_per_object} views, then new heads on that encoder. The table is of this second "
            "stage; docs/method.md has the loss weights of both.\n\n"
        )
    spread = " rising to ".join(
        f"{weights[key]:g}" for key in ("spread", "final_spread") if weights.get(key) is not None
    )
    noise, memory = recipe.get("routing_noise"), weights.get("embedding_memory")
    front_matter = FRONT_MATTER.replace(
        "tags:", f"base_model: timm/{config['encoder']}.{recipe['encoder_weights']}\ntags:"
    )
    return f"""{front_matter}
# {name}

A ResNet-18 with a self-routing projector of {capsules} capsules, for {size} px pictures of one object. Use it to retrieve views,
to estimate the rotation between two views, and as features for probes. Rotations are in the camera frame.

**These are not the paper's weights.** They were trained on a CPU, on renders of furniture, household things and toys,
starting from supervised ImageNet weights.

```python
from capsie_hub import CapsIE

model = CapsIE.from_pretrained("{name}")
```

## Scores

Of the weights as shipped. The meshes are {held_out["objects"]} Sweet Home 3D objects that training never saw, 50 views each, in the
3DIEBench-like scene; their classes are the catalogue's categories. ETH-80 (Leibe and Schiele, 2003) is {photographs["views"]:,}
photographs of {photographs["objects"]} cars, cows, cups, dogs and horses, never trained on. Both sets also guided the choice of the recipe,
so expect somewhat less on others. The baseline is the frozen ImageNet encoder at {size} px.
Chance for a rotation is answering "no rotation"; for the activations it is even use.

{_scores(results, record["float32"][name], record["results"][BASELINE])}

```sh
capsie-train evaluate {name} --data /usr/share/sweethome3d/furniture --photographs eth-80 \\
    --gallery-view {GALLERY_VIEW} --out results/{name}
```

Weight matrices are stored as int8; "In float32" is the same model before that rounding.

A capsule counts as in use if it is the most active in at least a tenth of an even share of the views. Some capsules answer to
kinds of object that one catalogue lacks. On {mixed["sets"]["val"]["objects"]} unseen objects from all four sources of the training meshes, {mixed["scores"]["capsules"]["in_use"]:.0f} of {capsules} are in use,
identity by `activations` is {mixed["scores"]["identity/activations"]["top1"]:.3f} and MRR is {mixed["scores"]["retrieval"]["mrr"]:.3f}; for those, give `--data` what the training command below has.

The paper (first arXiv version, table 3) reports MRR 0.47 and H@1 0.36 on 3DIEBench. Those figures are not reproduced here, and
cannot be compared with these: the objects, the pictures and the frame all differ.

## Where it fails

- **Photographs.** It saw only renders, and its MRR falls from {scores["retrieval"]["mrr"]:.2f} on those to {scores["photographs/retrieval"]["mrr"]:.2f} on ETH-80. There `embed` identifies {scores[IDENTITY]["top1"]:.1%} of the views, and the baseline {record["results"][BASELINE]["scores"][IDENTITY]["top1"]:.1%}. Check on your own first.
- **Symmetry.** A symmetric object has several right rotations. Ask `relative_rotation` for several `modes`.
- **Clutter and small objects.** Every training picture had one object, near the centre and spanning about half the frame or more. Crop to that.
- **Large turns.** Between arbitrary views of the meshes, the median error of `relative_rotation` is {scores["relative-rotation"]["median_degrees"]:.0f} degrees. ETH-80's pairs are 20 to 60 degrees apart.
- **Fine detail.** At {size} px, objects that differ only in print or small parts look alike.

## Training

```sh
sudo apt-get install sweethome3d-furniture
git clone https://github.com/M3-org/base-meshes && git -C base-meshes checkout 2b944200
git clone https://github.com/KayKit-Game-Assets/KayKit-Furniture-Bits-1.0 kaykit/furniture
git clone https://github.com/KayKit-Game-Assets/KayKit-Restaurant-Bits-1.0 kaykit/restaurant
python training/pretrain.py {recipe_name(recipe)} --data /usr/share/sweethome3d/furniture builtin base-meshes kaykit
```

Keep only the GLB files of base-meshes' `models` and KayKit's `gltf` folders: the run used copies of those, and the clones
have not been tried. One run trains capsie-16, capsie-32 and capsie-64 on a shared encoder, so their `embed` is the same. {timed} took {record["minutes"]} minutes on
{f"{as_text(record['hardware'])}. {as_text(record.get('note', ''))}".strip()}

{stages}| | This model | The paper |
|---|---|---|
| Data | {sum(meshes.values()):,} meshes, drawn afresh at every step: half in a 3DIEBench-like scene, half in a randomised one; half mirrored | 41,920 objects of 3DIEBench |
| Input | {size} px, padded to a square, ImageNet's statistics | 256 px |
| Start | {start} | Random |
| Primary capsules | {kernel}x{kernel} convolutions | 3x3 |
| Route weights at the start | {f"Normal, with a deviation of {noise:g}" if noise else "Zero"} | Zero, as usual for self-routing |
| Output poses | Batch norm without affine terms | As routed |
| Predictor | Fixed Wigner matrices of degree 0 to 3 | A learned hypernetwork |
| Frame | The camera's | The object's |
| Pose loss | {weights["equivariance"]:g} InfoNCE among images, over all ordered pairs, + {weights["rotation"]:g} InfoNCE among rotations + {weights["covariance"]:g} covariance | 5 squared error + 10 variance + covariance |
| Activation loss | {weights["identity"]:g} InfoNCE between an object's views + {spread} spread + {weights["balance"]:g} balance | 0.1 cross entropy + entropy |
| Embedding loss | {weights["embedding_identity"]:g} InfoNCE between an object's views{f", with negatives from the last {memory} steps too" if memory else ""} | None |
| A step | {objects} objects x {views} views | 1,024 pairs |
| Length | {steps:,} steps, {steps * objects * views:,} images | 2,000 epochs, 168M images |
| Adam | {recipe["learning_rate"]:g}, and {recipe["encoder_rate"]:g} times that for the encoder; a warm-up, a plateau and a linear decay | 0.001, constant |

## Data and terms

The starting weights are timm's (Apache-2.0), trained with labels on ImageNet-1k, which has terms of its own.

| Meshes | Trained on | Terms |
|---|---:|---|
| Debian's `sweethome3d-furniture` 1.8, gathered for Sweet Home 3D by Emmanuel Puybaret / eTeks | {meshes["furniture"]} | See below |
| This project's procedural objects | {meshes["builtin"]} | MIT |
| thebasemesh.com, as converted by M3-org | {meshes["base-meshes"]} | CC0 |
| KayKit Furniture Bits and Restaurant Bits, by Kay Lousberg | {meshes["kaykit"]} | CC0 |

The Sweet Home 3D models were made by:

{creators}
"""  # noqa: E501


def _scores(results: dict[str, Any], unrounded: dict[str, Any], baseline: dict[str, Any]) -> str:
    rows = []
    for task, title in TASK_TITLES.items():
        for place, (metric, value) in enumerate(results["scores"][task].items()):
            label, decimals = METRICS[metric]
            frozen = baseline["scores"].get(task, {}).get(metric)
            figures = (value, results["chance"][task][metric], frozen, unrounded[task][metric])
            cells = ["" if figure is None else format_figure(figure, decimals) for figure in figures]
            rows.append(["" if place else title, label, *cells])
    return "\n".join(format_table(["Task", "Metric", "Score", "Chance", "Baseline", "In float32"], rows))
