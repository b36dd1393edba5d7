"""The 3D Manufacturing Format, with its extensions for materials and for production."""
