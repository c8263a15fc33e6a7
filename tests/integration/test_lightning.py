import lightning
import pytest
import torch

import episodepipes as ep
from support import episodes

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]


class Recording(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.seen = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.trained += batch["x"].tolist()
        return self.weight * 1

    def validation_step(self, batch):
        self.seen += batch["x"].tolist()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def batches(*stages):
    steps = episodes(6) | ep.segment(None)
    for stage in stages:
        steps |= stage
    return steps | ep.shard("pad") | ep.batch(2) | ep.collate(["x"])


def trainer(**options):
    return lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing="callbacks" in options, **options)


@pytest.mark.parametrize("action", ["validate", "test", "predict"])
@pytest.mark.parametrize("stages", [[], [ep.shuffle_buffer(1)]], ids=["sized", "stream"])
def test_each_call_sees_every_step(action, stages):
    model, pipe, runner = Recording(), batches(*stages), trainer()
    for _ in range(2):
        getattr(runner, action)(model, pipe)
    assert model.seen == list(range(6)) * 2


@pytest.mark.parametrize(("interval", "times"), [(1.0, 2), (1, 6)])
def test_validation_inside_fit_is_whole_after_the_sanity_check(interval, times):
    model = Recording()
    trainer(max_epochs=2, val_check_interval=interval).fit(model, batches(), batches())
    assert model.trained == list(range(6)) * 2 and model.seen == list(range(4)) + list(range(6)) * times


def fitted(pipe, folder, start=None, every=None, **limits):
    when = {"every_n_train_steps": every} if every else {}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    trainer(callbacks=[saving], **limits).fit(model := Recording(), pipe, ckpt_path=start)
    return model.trained


@pytest.mark.parametrize(
    ("stages", "every", "limits"),
    [
        ([ep.shuffle(), ep.repeat()], 1, {"max_steps": 5}),
        ([ep.shuffle_buffer(4)], 1, {"max_epochs": 2}),
        ([ep.shuffle_buffer(4)], None, {"max_epochs": 2}),
        ([ep.shuffle(), ep.repeat()], None, {"max_epochs": 3, "limit_train_batches": 2}),
        ([ep.shuffle()], 1, {"max_epochs": 2}),
    ],
    ids=["endless", "stream", "stream by epochs", "endless in epochs", "sized"],
)
def test_a_resumed_run_trains_on_the_rest_although_lightning_reads_ahead(tmp_path, stages, every, limits):
    whole = fitted(batches(*stages), tmp_path / "whole", every=every, **limits)
    checkpoints = sorted((tmp_path / "whole").iterdir())[:-1]
    assert checkpoints
    for path in checkpoints:
        step = int(path.stem.removeprefix("step="))
        assert fitted(batches(*stages), tmp_path / path.stem, path, every, **limits) == whole[2 * step :], step
