"""A progress bar on standard error, for work that turns out to be long."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 0.5  # Shorter work ends before rich is even imported.
REFRESH_SECONDS = 0.1
PLANNING, WRITING, FINISHING = range(3)


def _stage(done: int, total: int) -> int:
    if not total:
        return PLANNING
    return WRITING if done < total else FINISHING


@contextmanager
def bar(stages: tuple[str, ...]) -> Iterator[Callable[[int, int], None]]:
    """`stages` names the work before the first byte is written, while that lasts, and after it, or only the first."""
    state, finished = [0, 0], threading.Event()

    def advance(done: int, total: int) -> None:
        state[:] = done, total

    def show() -> None:
        if finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            tasks = [progress.add_task(name, total=None, visible=False) for name in stages]
            while not finished.wait(REFRESH_SECONDS):
                done, total = state
                for stage, task in enumerate(tasks):
                    progress.update(task, visible=stage == _stage(done, total))
                if total:
                    progress.update(tasks[WRITING], completed=done, total=total)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        finished.set()
        thread.join()
