site_name: episodepipes
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/.examples.py]
nav:
  - index.md
  - tutorial.md
  - Guides: [switching.md, curating.md, recordings.md, trainers.md, replay.md, video.md, sidecars.md, gpus.md, cloud.md, looking.md, extending.md]
  - Reference:
      [concepts.md, pipes.md, episodes.md, formats.md, datasets.md, robots.md, tables.md, writing.md, recipes.md, api.md]
  - About: [limits.md, benchmarks.md, architecture.md, changelog.md]
