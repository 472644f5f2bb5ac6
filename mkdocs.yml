site_name: Rollstore
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - backends.md
  - Using a buffer: [records.md, queues.md, replay.md, sequences.md, pixels.md, gpu.md, updates.md, resuming.md, language-models.md, configuration.md, jsonl.md, serving.md, ray.md]
  - Running it: [operations.md, monitoring.md, cli.md]
  - With other tools: [data.md, recording.md, trainers.md, rllib.md, sb3.md, torchrl.md, frameworks.md, trinity.md]
  - Extending it: [plugins.md, writing-a-backend.md, conformance.md]
  - Reference: [api.md, guarantees.md, performance.md, architecture.md, formats.md]
