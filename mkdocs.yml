# `make docs` links the pages into docs_dir, and builds the site.
site_name: savegame
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # so that it opens without a server
exclude_docs: __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # the adapters are read, not imported
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: [wait] # of the exporting listeners
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Training:
      - docs/resumable.md
      - docs/shapes.md
      - docs/guide.md
      - docs/state.md
      - docs/files.md
      - docs/environments.md
      - docs/simulators.md
      - docs/loaders.md
      - docs/jax.md
      - docs/gpu.md
      - docs/ranks.md
      - docs/checking.md
  - When a run is killed:
      - docs/preemption.md
      - docs/mirror.md
      - docs/durability.md
  - Using checkpoints:
      - docs/cli.md
      - docs/logging.md
      - docs/report.md
      - docs/transfer.md
      - docs/export.md
  - Frameworks:
      - docs/frameworks.md
      - docs/integrations/sb3.md
      - docs/integrations/torchrl.md
      - docs/integrations/rsl_rl.md
      - docs/integrations/rl_games.md
      - docs/integrations/skrl.md
      - docs/integrations/tianshou.md
      - docs/integrations/lightning.md
      - docs/integrations/transformers.md
      - docs/integrations/mlagents.md
      - docs/integrations/ding.md
      - docs/integrations/lerobot.md
      - docs/adapters.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md
      - docs/format.md
      - docs/old-formats.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
