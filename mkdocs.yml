site_name: episodepipes
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/.examples.py]
nav:
  - index.md
  - tutorial.md
  - Basics: [concepts.md, pipes.md]
  - Guides:
      [switching.md, robots.md, trainers.md, recordings.md, curating.md, replay.md, recipes.md, video.md, sidecars.md,
       gpus.md, cloud.md, looking.md, extending.md]
  - Reference: [episodes.md, formats.md, datasets.md, tables.md, writing.md, api.md]
  - About: [limits.md, benchmarks.md, architecture.md, changelog.md]
