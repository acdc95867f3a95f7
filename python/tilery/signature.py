"""What a model says about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Declaration:
    """An input or an output. A dynamic dimension is a name or `None`; the shape is `None` if its rank is unknown."""

    name: str
    dtype: str
    shape: list[int | str | None] | None
    is_sequence: bool
    is_optional: bool


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
