site_name: eigenspan
site_description: Exact PCA on any array, on any device, at any size

theme:
  name: readthedocs
  navigation_depth: 3

nav:
  - Overview: index.md
  - Start:
      - tutorial.md
      - migrating.md
  - Guides:
      - gpu.md
      - pytorch.md
      - recipes.md
      - large-data.md
      - missing-values.md
      - single-cell.md
      - genetics.md
      - climate.md
      - statistics.md
      - plots.md
      - command-line.md
  - Reference:
      - api.md
      - accuracy.md
      - file-format.md
      - benchmarks.md
      - gpu-benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
