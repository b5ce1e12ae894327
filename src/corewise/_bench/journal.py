"""The results so far. They are saved after each one, so that a sweep which was stopped can go on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from corewise._bench.cases import Setup, Workload
from corewise._bench.results import Measurement
from corewise._errors import CorewiseError
from corewise._files import read_json

FORMAT = "corewise bench 1"


class ResultLog:
    def __init__(
        self, model: Mapping[str, Any], machine: dict[str, Any], save: Callable[[list[Measurement]], None]
    ) -> None:
        self.machine, self._model, self._save = machine, model, save
        self.results: list[Measurement] = []

    def resume(self, path: Path) -> None:
        """Takes up the results in a file, unless any is of another model or machine."""
        for result in (found := _read_results(path)):
            if result.model.get("identity") != self._model["identity"]:
                raise CorewiseError(
                    f"{path} holds results of another model, or of {self._model['name']} before it changed. "
                    "Choose another file."
                )
            for name, value in self.machine.items():
                if (earlier := result.machine.get(name)) != value:
                    raise CorewiseError(
                        f"{path} holds results of another machine: its {name} was {earlier!r:.100}, "
                        f"and here it is {value!r}. Choose another file."
                    )
        self.results = [replace(result, model=dict(self._model)) for result in found]

    def find(self, setup: Setup, workload: Workload) -> Measurement | None:
        """What was skipped or had no answer at all is worth another try."""
        known = (each for each in self.results if (each.asked, each.workload) == (setup, workload))
        return next((each for each in known if each.timing and each.timing.ttft_s), None)

    def add(self, result: Measurement) -> None:
        case = result.asked, result.workload
        self.results = [*(each for each in self.results if (each.asked, each.workload) != case), result]
        self._save(self.results)


def _read_results(path: Path) -> list[Measurement]:
    from pydantic import TypeAdapter, ValidationError

    document = read_json(path)
    if document.get("format") != FORMAT:
        raise CorewiseError(
            f"{path} was not written by this version of `corewise bench`. Choose another file."
        )
    try:
        reader = TypeAdapter(list[Measurement], config={"allow_inf_nan": False})
        return reader.validate_python(document.get("results"))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, ("results", *fault["loc"])))
        raise CorewiseError(f"{path} is damaged at {place}: {fault['msg']}. Choose another file.") from None
