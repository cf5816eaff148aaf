site_name: tfrecord_lite
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
hooks: [docs/hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            docstring_section_style: list
            extensions: [docs/hooks.py]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Guides:
      - docs/looking.md
      - docs/reading.md
      - docs/training.md
      - docs/recipes.md
      - docs/episodes.md
      - docs/converting.md
      - docs/tables.md
      - docs/writing.md
      - docs/publishing.md
      - docs/cloud.md
      - docs/damage.md
      - docs/porting.md
  - Look up:
      - docs/reference.md
      - docs/formats.md
      - docs/performance.md
      - CHANGELOG.md
  - Develop:
      - docs/architecture.md
      - CONTRIBUTING.md
