"""The object that is looked for: its shape, and all that is computed from it before any picture is seen."""
