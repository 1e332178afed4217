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
  - docs/tutorial.md
  - Manual:
      - docs/guide.md
      - docs/state.md
      - docs/environments.md
      - docs/frameworks.md
      - docs/jax.md
      - docs/clusters.md
      - docs/tools.md
      - docs/durability.md
  - Reference:
      - docs/api.md
      - docs/tested.md
      - docs/benchmarks.md
      - docs/format.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
