"""The thread pool of `InferenceSession.run_async`."""

import functools
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

RunCallback = Callable[[list[Any], Any, str], object]


@functools.cache
def get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="tilery-run-async")


# A forked process inherits the executor without its threads.
os.register_at_fork(after_in_child=get_executor.cache_clear)


def submit_run(run_model: Callable[[], list[Any]], callback: RunCallback, user_data: object) -> None:
    def run_and_invoke_callback() -> None:
        try:
            outputs, message = run_model(), ""
        except Exception as error:
            outputs, message = [], str(error) or repr(error)
        try:
            callback(outputs, user_data, message)
        except Exception:
            # No caller holds the future, which would discard the exception.
            traceback.print_exc()

    get_executor().submit(run_and_invoke_callback)
