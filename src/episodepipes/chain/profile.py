"""Where a pipe's time goes, and what to change."""

from dataclasses import dataclass

from episodepipes.base import meter
from episodepipes.base.errors import printable
from episodepipes.base.meter import Totals
from episodepipes.chain.link import Link
from episodepipes.runtime.choice import Choice
from episodepipes.tensors.ranks import cpu_share

_NEGLIGIBLE = 0.05  # of the consumer's time


@dataclass(frozen=True)
class Profile:
    """What `pipe.profile()` gives. Times are seconds; those of `stages` and `keys` are summed over all workers."""

    items: int
    starting: float
    """The consumer's wait for the first item of each epoch."""
    waited: float
    """Its wait for all other items."""
    working: float
    """Its own time between items."""
    stages: dict[str, float]
    keys: dict[str, float]
    bytes_read: int
    bytes_downloaded: int
    cache_hits: int
    cache_misses: int
    bottleneck: str
    advice: str
    workers: str = ""
    """Those of each stage that has any, and why if the pipe chose them."""

    def __str__(self) -> str:
        spent = self.starting + self.waited + self.working
        lines = [
            f"{self.items:,} items in {spent:.2f} s: {self.starting:.2f} s starting, {self.waited:.2f} s waiting, "
            f"{self.working:.2f} s in your loop",
            f"{self.bytes_read / 1e6:,.1f} MB read, {self.bytes_downloaded / 1e6:,.1f} MB downloaded; "
            f"cache: {self.cache_hits:,} hits, {self.cache_misses:,} misses",
            printable(f"workers: {self.workers}"),
        ]
        keys = {printable(key): seconds for key, seconds in self.keys.items()}
        width = max(map(len, [*self.stages, *keys]))
        for title, rows in (("stage", self.stages), ("key", keys)):
            total = sum(rows.values()) or 1
            if rows:
                lines.append(f"{title:<{width + 2}}  seconds  share")
            lines += [f"  {name:<{width}} {seconds:8.3f} {seconds / total:6.0%}" for name, seconds in rows.items()]
        return "\n".join([*lines, printable(f"bottleneck: {self.bottleneck}. {self.advice}")])


def profile_of(last: Link, totals: Totals, choices: dict[int, Choice]) -> Profile:
    links = last.name_links()
    used = {name: _find_workers(link, choices) for name, link in links.items()}
    own = [name for name, link in links.items() if link.traits.workers and link.traits.workers.link == link.token]
    keys = {name[1]: seconds for name, seconds in totals.items() if isinstance(name, tuple) and name[0] == "key"}
    bottleneck, advice = _diagnosis(links, used, keys, totals)
    return Profile(
        items=int(totals[meter.ITEMS]),
        starting=totals[meter.STARTING],
        waited=totals[meter.WAITED],
        working=totals[meter.BETWEEN],
        stages={name: totals[link.token] + totals["job", link.token] for name, link in links.items()},
        keys=dict(sorted(keys.items(), key=lambda entry: -entry[1])),
        bytes_read=int(totals[meter.READ]),
        bytes_downloaded=int(totals[meter.DOWNLOADED]),
        cache_hits=int(totals[meter.HITS]),
        cache_misses=int(totals[meter.MISSES]),
        bottleneck=bottleneck,
        advice=advice,
        workers="; ".join(f"{used[name]} for {name}" for name in own) or "none",
    )


def _find_workers(link: Link, choices: dict[int, Choice]) -> Choice:
    """What performs a link's jobs, whether the pipe chose it or the user."""
    if (workers := link.traits.workers) is None:
        return Choice()
    kind = workers.executor if isinstance(workers.executor, str) else f"of a {type(workers.executor).__name__}"
    return choices.get(workers.link) or Choice(kind, workers.size, "so far" if workers.chosen else "")


def _diagnosis(
    links: dict[str, Link], used: dict[str, Choice], keys: dict[str, float], totals: Totals
) -> tuple[str, str]:
    starting, waited, working = (totals[name] for name in (meter.STARTING, meter.WAITED, meter.BETWEEN))
    if not totals[meter.ITEMS]:
        return "unknown", "Iterate the pipe first."
    if starting + waited < _NEGLIGIBLE * working or (waited < _NEGLIGIBLE * working and starting < working):
        return "your loop", "The pipe keeps up."
    if starting > waited + working:
        return "starting", "Run for longer, or add repeat(), so that no epoch starts with nothing read ahead."

    def delay(name: str) -> float:
        return totals[links[name].token] + totals["job", links[name].token] / max(used[name].count, 1)

    link = links[name := max(links, key=delay)]
    if link.stage._name_ != "collate" or not keys:
        return name, _advice(link, used[name], None, totals)
    key = max(keys, key=keys.__getitem__)
    return f'{name}, mostly "{key}"', _advice(link, used[name], key, totals)


def _advice(link: Link, used: Choice, key: str | None, totals: Totals) -> str:
    workers, jobs, cpus = link.traits.workers, totals["job", link.token], cpu_share()
    if totals[link.token] > jobs:
        return "It runs on one thread, whatever the workers; prefetch() after it overlaps it with your loop."
    if totals[meter.STORE] > jobs / 2:
        return "It waits for the store. Use shuffle(lanes=K), and let EPISODEPIPES_CACHE_BYTES hold the dataset."
    if totals[meter.VIDEO] > jobs / 2 and key is not None:
        return (
            f'It decodes video. Decode it once: put conform({{"{key}": shape}}) | cache(codec="jpeg") after the '
            "reader, and run() that pipe before training."
        )
    if totals[meter.THRASHED]:
        return "Blocks are decoded again and again. Raise cache_bytes=, use shuffle(lanes=K), or add cache()."
    if workers is None:
        return f"It has no workers. Set workers={cpus}."
    if not used.count:
        return "Its batches are so small that workers would only slow them. Larger ones cost less for each row."
    if isinstance(workers.executor, str) and used.count > cpus:
        return f"It has more workers than CPUs. Unless it waits for a disk, set workers={cpus}."
    if used.kind == "threads" and (totals[meter.CPU] < 0.7 * totals[meter.JOBS] or used.count < cpus):
        return f'Its threads do not keep the CPUs busy. Try executor="processes", workers={cpus}.'
    if workers.chosen and used.count < cpus:
        return f"Its workers are busy, and {used.limit}."
    if used.count < cpus or not isinstance(workers.executor, str):
        return f"Its workers are busy. Raise workers= from {used.count}."
    if key is not None and totals[meter.MISSES] > totals[meter.HITS]:
        return f'All CPUs are decoding. Put cache(["{key}"]) after the reader, so that each step is decoded once.'
    return "All CPUs are busy. Ask for fewer keys or steps, or move transforms after prefetch(), to the GPU."
