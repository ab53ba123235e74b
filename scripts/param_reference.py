"""Prints docs/reference/params.md from the Params' own documentation."""

from spark_dl_ml._ml.params import groups
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.frameworks import KerasParams, LightningParams, TorchParams
from spark_dl_ml._ml.search import SearchParams
from spark_dl_ml._tasks import tabular_params
from spark_dl_ml._tasks.text_generator import GenerationParams

INTRODUCTION = """\
# Params

Each is a constructor keyword, and has `getX` and `setX`. `None` puts a Param back to its default.
A fitted model has those marked ✓. `make docs` writes this page from the code.

The tabular stages have those of the last three sections, those of workers and of recovery,
and `weightCol`, `validationIndicatorCol`, `classWeight`, `metrics`, `seed`, `device`, `threshold`
and the output columns."""


def main() -> None:
    print(INTRODUCTION)
    own = (
        TorchParams,
        KerasParams,
        LightningParams,
        groups.ModelOnlyParams,
        GenerationParams,
        SearchParams,
        tabular_params.TableLabelParams,
        tabular_params.PredictedLabelParams,
        tabular_params.TableParams,
    )
    for group in [*groups.EstimatorParams.__mro__[::-1], groups.StepParams, *own]:
        settings = [member for member in vars(group).values() if isinstance(member, AutoParam)]
        if not settings:
            continue
        print(f"\n## {group.__doc__}\n\n| Param | Default | Model | Meaning |\n|---|---|---|---|")
        for setting in settings:
            default = "" if setting.default is None else f"`{setting.default!r}`"
            on_model = "✓" if issubclass(groups.ModelParams, group) else ""
            print(f"| `{setting.name}` | {default} | {on_model} | {setting.doc} |")


if __name__ == "__main__":
    main()
