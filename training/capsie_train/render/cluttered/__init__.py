"""The cluttered scene: printed objects among others, before photographs, at any roll and in any framing."""
