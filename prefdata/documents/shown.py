"""A result that people read."""

from prefdata.documents.blocks import Document
from prefdata.documents.html import as_page
from prefdata.documents.markdown import as_markdown
from prefdata.documents.text import as_text
from prefdata.support.notebook import framed


class Shown:
    """It prints as in the terminal, and a notebook shows its page."""

    def _document(self) -> Document:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self._document())

    def html(self) -> str:
        """As one self-contained page."""
        return as_page(self._document())

    def markdown(self) -> str:
        """As Markdown, for a pull request or a data set's card."""
        return as_markdown(self._document())

    def _repr_html_(self) -> str:
        return framed(self.html())
