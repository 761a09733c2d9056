"""Messages for the user, which go to standard error."""

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    """Print `message` verbatim, above any progress bar."""
    console.print(message)
