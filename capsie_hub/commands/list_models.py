"""`capsie list`"""

from capsie_hub.store.checkpoint import stored_config
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import list_models


def list_zoo() -> None:
    """List the bundled models, which load without a network."""
    row = "{:<12}{:<12}{:<10}{:<8}{:<14}{}".format
    print(row("name", "encoder", "capsules", "input", "predictor", "frame"))
    for name in list_models():
        config = stored_config(find_model(name))
        print(row(name, config.encoder, config.capsules, f"{config.image_size} px", config.predictor, config.frame))
