"""What `wcacl train` makes of its final model, besides the bare scores. One rank does all of it."""

import logging
from collections.abc import Sequence
from typing import Any

from wcacl_fast.config import Experiment
from wcacl_fast.engine.earlier import source_of
from wcacl_fast.engine.start import Start
from wcacl_fast.errors import InputError
from wcacl_fast.inference.network import Predictor
from wcacl_fast.model.network import Network
from wcacl_fast.run.folder import Run
from wcacl_fast.scoring.appraisal import appraised
from wcacl_fast.scoring.calibrating import calibrations
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import Logits, Outputs, Scores, summarise
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)


class Review:
    def __init__(
        self, experiment: Experiment, tasks: Sequence[Task], start: Start, folder: Run, ranks: Ranks
    ) -> None:
        """Make it before training, which is when its warnings are of use."""
        self._experiment, self._start, self._folder, self._alone = (
            experiment,
            start,
            folder,
            Ranks(ranks.device),
        )
        self._forgetting = start.forgetting(experiment, tasks)

    def scores(self, dev: Sequence[Outputs], test: Sequence[Outputs], network: Network) -> Scores:
        """With intervals and baselines, and what became of inherited tasks. It also writes files."""
        scores, final = _appraised(dev), self._logits(network)
        if test:
            scores["test"] = _appraised(test)
        if earlier := self._forgetting.scores(lambda: self._logits(self._start.again().as_it_is()), final):
            scores["earlier"] = earlier
        self._folder.save_diagnoses(_diagnoses(dev))
        self._folder.save_calibrations(self._inherited_calibrations() | self._own_calibrations(dev, final))
        return scores

    def _logits(self, network: Network) -> Logits:
        return Predictor.of(network, self._experiment.train, self._alone).logits

    def _own_calibrations(self, dev: Sequence[Outputs], logits: Logits) -> dict[str, Any]:
        train = self._experiment.train
        if not train.calibrate:
            return {}
        fitted = calibrations(logits, [own.task for own in dev], train.eval_rows, known=dev)
        for name, own in fitted.items():
            for warning in own["warnings"]:
                log.info("Calibrating task %r: %s", name, warning)
        return fitted

    def _inherited_calibrations(self) -> dict[str, Any]:
        """Those of the tasks that answer as they did."""
        names = {
            record.config.name for record in self._start.inherited(self._experiment)
        } - self._forgetting.exposed
        stored = source_of(self._experiment.model.encoder).calibrations() if names else {}
        return {name: own for name, own in stored.items() if name in names}


def _appraised(outputs: Sequence[Outputs]) -> Scores:
    return summarise({own.task.name: appraised(*own) for own in outputs})


def _diagnoses(dev: Sequence[Outputs]) -> dict[str, Any]:
    found = {}
    for own in dev:
        try:
            found[own.task.name] = Diagnosis(*own).as_json()
        except InputError as error:  # its file has gone or changed since, which must not cost the run
            log.warning("The report shows no mistakes of task %r: %s", own.task.name, error)
    return found
