"""Loading in DataLoader workers."""

from collections.abc import Callable
from dataclasses import dataclass

from deepshap.auditing.data.samples import DataSource, Sample
from deepshap.auditing.single_pass.loading import BatchDataset, load_batches


@dataclass(frozen=True)
class DatasetWithProbe(BatchDataset):
    probe: Callable

    def __getitem__(self, index):
        return [self.probe(index)]


def test_a_field_that_spawned_workers_cannot_receive_is_used_in_the_main_process():
    samples = [Sample("a", None), Sample("b", None)]
    source = DataSource(samples, loader_options={"multiprocessing_context": "spawn"})
    dataset = DatasetWithProbe(source, {}, [], [], 1, None, None, False, lambda index: index + 1)
    assert list(load_batches(dataset, worker_count=1)) == [1, 2]
