"""What the user has said about which part of the data to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """A column is given by its header, or by its number from 1."""

    split: str | None = None
    training: bool = False
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    reads_label_files: bool = True

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.image_column, self.label_column, self.split_column) if name]
