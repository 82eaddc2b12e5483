import html
import re

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import torchmtl as tm
from tests.reference import related_tasks
from tests.report.examples import AWKWARD, full_report
from torchmtl.training import RiskLogger, log_report


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def text(events, tag):
    return events.Tensors(tag)[0].tensor_proto.string_val[0]


def settings(events):
    return parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder, report = tmp_path_factory.mktemp("events"), full_report(AWKWARD + [f"s{n}" for n in range(132)], rows=5)
    log_report(report, folder, settings={"solver": "auto", "kernel": None, "data": {"rows": 3}}, step=4)
    return report, read(folder)


def test_every_task_has_its_own_scalars_once(logged):
    report, events = logged
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("task_estimated_rmse/")]
    assert [events.Scalars(tag)[0].value for tag in tags] == pytest.approx([t.estimated_rmse for t in report.tasks])
    assert all(tag.count("/") == 1 and len(events.Scalars(tag)) == 1 for tag in events.Tags()["scalars"])
    (gap,) = events.Scalars("risk/gap")
    assert (gap.step, gap.value) == (4, pytest.approx(report.overall.estimated_rmse - report.overall.empirical_rmse))
    assert events.Scalars("source_weight/北京")[0].value == 0.75


def test_the_layout_gives_each_task_a_chart_of_its_own_tags(logged):
    _, events = logged
    categories = Layout.FromString(text(events, "custom_scalars__config__")).category
    assert max(len(category.chart) for category in categories) <= 13
    assert [category.closed for category in categories] == [False] + [True] * 12
    charts = [chart for category in categories[1:] for chart in category.chart[:-1]]
    assert len(charts) == 139
    for chart in charts[:10]:
        found = [tag for tag in events.Tags()["scalars"] if any(re.match(p, tag) for p in chart.multiline.tag)]
        assert [tag.split("/")[1] for tag in found] == [chart.title] * 4


def test_plots_table_and_settings_are_there(logged):
    _, events = logged
    assert len(events.Tags()["images"]) == 6
    page = markdown_to_safe_html(text(events, "report/text_summary").decode())
    assert "<b>" not in page and "<em>" not in page and page.count("<tr>") == 141
    assert "<b>x</b>|*y*" in html.unescape(page)
    assert settings(events)["solver"].string_value == "auto"
    assert settings(events)["data/rows"].number_value == 3


class KernelLearning(LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.krr = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf", 9.0), tm.CentralOffset(3)))

    def training_step(self, batch):
        return -self.krr.condition(*related_tasks(10, 3)).log_evidence()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@pytest.mark.filterwarnings("ignore")
def test_the_callback_follows_a_users_own_training(tmp_path):
    def report(module):
        modes.append(module.krr.training)
        return module.krr.fit(*related_tasks(10, 3)).evaluate(*related_tasks(10, 3, seed=1))

    modes = []

    module, loggers = KernelLearning(0.3), [TensorBoardLogger(tmp_path, "", ""), CSVLogger(tmp_path, "csv", "")]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(max_epochs=4, logger=loggers, callbacks=[RiskLogger(report, every_n_epochs=2)], **quiet).fit(module, [0])
    assert modes == [False] * 3 and module.krr.training
    events = read(tmp_path)
    points = events.Scalars("task_bound_rmse/2")
    assert [point.step for point in points] == [0, 2, 4]
    assert points[0].value != points[-1].value == pytest.approx(report(module).tasks[2].bound_rmse)
    assert settings(events)["rate"].number_value == 0.3
    assert "plots/gain" in events.Tags()["images"]
    assert "risk/estimated_rmse" in (tmp_path / "csv/metrics.csv").read_text()


def test_a_model_in_place_of_a_report_is_refused(tmp_path):
    model = KernelLearning(0.1).krr
    with pytest.raises(TypeError, match=r"model\.report\(\)"):
        log_report(model, tmp_path)
    with pytest.raises(TypeError, match=r"model\.report\(\)"):
        RiskLogger(model)
