site_name: torchdata_ext
# `make docs` links the pages into this folder as they lie in the repository, so that one relative link serves both.
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Guides:
      - docs/switching.md
      - docs/slow-loader.md
      - docs/failures.md
      - docs/resuming.md
      - docs/hdf5.md
      - docs/hdf5-recipes.md
      - docs/speech.md
      - docs/speech-recipes.md
      - docs/batching.md
      - docs/gpu.md
      - docs/remote.md
      - docs/inspecting.md
      - docs/coming-from.md
      - notebooks/README.md
  - Reference:
      - docs/reference/loader.md
      - docs/reference/differences.md
      - docs/reference/frameworks.md
      - docs/reference/hdf5.md
      - docs/reference/speech.md
      - docs/reference/manifests.md
      - docs/reference/audio.md
      - docs/reference/batching.md
      - docs/reference/storage.md
      - docs/reference/commands.md
  - Project:
      - docs/benchmarks.md
      - docs/platforms.md
      - docs/formats.md
      - docs/architecture.md
      - CHANGELOG.md
