# mkdocs build --strict -f docs/site/mkdocs.yml    writes build/site; it needs fp8debug[docs]
site_name: fp8debug
site_description: A low-precision debugger for JAX
docs_dir: ..
site_dir: ../../build/site
exclude_docs: |
  /site/*
  !/site/site.css
use_directory_urls: false  # so that the pages also open from a disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would load from the network.
  navigation_depth: 2
extra_css: [site/site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [doctests.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            docstring_section_style: list

nav:
  - index.md
  - Jobs:
      - Watch a run: tutorial.md
      - Find and fix a fault: diagnose.md
      - Check a port: compare.md
      - Train in 4 or 8 bits: training.md
      - Serve a quantized model: planning.md
  - Guides:
      - How watching works: watching.md
      - Your framework: frameworks.md
      - Storing runs: runs.md
      - The report: report.md
      - NaN and Inf: nonfinite.md
      - Float16: float16.md
      - Remedies: remedies.md
      - Checkpoints: checkpoints.md
      - Tests: pytest.md
      - Coming from Transformer Engine: transformer-engine.md
  - Reference:
      - API: reference.md
      - Command line: cli.md
      - Statistics: statistics.md
      - Recipes: recipes.md
      - Config files: yaml.md
      - The run format: run-format.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Internals: internals.md
