"""The exceptions of the studies."""


class MissingDependencyError(ValueError):
    """A pretrained model, or a package that it needs, cannot be loaded."""
