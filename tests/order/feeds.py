"""Running every worker of a rank in this process, in the turns that a DataLoader gives them."""

from itertools import pairwise, zip_longest

from order.record_files import SCHEMA

from tfrecord_lite.data.cache import Cache
from tfrecord_lite.data.feed import Feed
from tfrecord_lite.data.inference import declared_decoder
from tfrecord_lite.data.options import Settings
from tfrecord_lite.data.order import Deal


def make_feed(
    paths, batch_size, rank=0, ranks=1, drop_last=False, equal_steps=True, cache_dir=None, **options
):
    settings = Settings(**{"seed": 0, **options})
    rules = Deal(0, 0, batch_size, ranks, drop_last, equal_steps)
    decoder = declared_decoder(SCHEMA)
    return Feed(settings.files(paths), decoder, settings, rules, rank, Cache(cache_dir))


def batches_of(feed, workers=1, epoch=0, position=0, skipped=None):
    """The ids of each batch. Skipped errors are added to `skipped`."""

    def of_worker(worker):
        for chunk in feed.run(epoch, position, worker, workers):
            if skipped is not None:
                skipped.extend(chunk.skipped)
            ids = chunk.decoded.columns[0].tolist()
            yield from (ids[start:end] for start, end in pairwise(chunk.splits))

    turns = zip_longest(*map(of_worker, range(workers)))
    return [batch for turn in turns for batch in turn if batch is not None]
