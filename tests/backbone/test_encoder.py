import threading
from itertools import count, islice
from types import SimpleNamespace

from aptune.backbone.encoder import Encoder
from aptune.backbone.hardware import Hardware
from aptune.backbone.views import Preprocessing


def test_map_in_threads_reads_lazily_on_the_calling_thread_and_stops_when_closed():
    backbone = SimpleNamespace(hardware=Hardware.from_preferences(use_cuda=False))
    reader_threads, initial_threads = [], set(threading.enumerate())

    def iter_items():
        for item in count():
            reader_threads.append(threading.current_thread())
            yield item

    results = Encoder(backbone, Preprocessing(), workers=2).map_in_threads(str, iter_items())
    assert list(islice(results, 3)) == ["0", "1", "2"]
    results.close()

    assert set(reader_threads) == {threading.current_thread()}
    assert len(reader_threads) < 5 * backbone.hardware.encoder_batch_size
    assert set(threading.enumerate()) <= initial_threads
