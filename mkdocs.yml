site_name: torchkeel
site_description: Fast C++20 and CUDA operators for PyTorch
site_dir: build/site
use_directory_urls: false  # So that the site can be read from the disk, without a server.
hooks: [tools/site_hooks.py]
watch: [README.md, CHANGELOG.md, python]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # Reads the source, so the site needs neither torch nor a build.
            docstring_section_style: list
            docstring_options:
              warnings: false  # A line may describe several arguments, as in "mean, std: ...".
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/install.md
      - guides/attention.md
      - guides/flash-attn.md
      - guides/sdpa.md
      - guides/generation.md
      - guides/small-caches.md
      - guides/eight-bits.md
      - guides/transformers.md
      - guides/serving.md
      - guides/diffusers.md
      - guides/sparse-models.md
      - guides/sparse-recovery.md
      - guides/sparse-transformers.md
      - guides/jpeg-training.md
      - guides/rnn-training.md
      - guides/distributed.md
      - guides/machine.md
      - guides/long-jobs.md
  - Reference:
      - reference/attention.md
      - reference/modifications.md
      - reference/ready-made-mods.md
      - reference/block-masks.md
      - reference/paged-cache.md
      - reference/drop-in.md
      - reference/transformers.md
      - reference/sparse-models.md
      - reference/sparse-recovery.md
      - reference/sparse.md
      - reference/image-loader.md
      - reference/jpeg.md
      - reference/jpeg-vendors.md
      - reference/rnn.md
      - reference/advantages.md
      - reference/distributed.md
      - reference/topology.md
      - reference/kernel-cache.md
      - reference/cli.md
      - reference/errors.md
      - reference/gpus.md
      - reference/building.md
      - reference/glossary.md
  - Python API:
      - api/attention.md
      - api/flash-attn.md
      - api/sparse.md
      - api/image.md
      - api/rnn.md
      - api/distributed.md
      - api/integrations.md
      - api/machine.md
  - Benchmarks:
      - benchmarks/results.md
      - benchmarks/methods.md
  - Internals:
      - internals/architecture.md
      - internals/developing.md
      - internals/extending.md
      - internals/host-time.md
      - internals/attention-compiler.md
      - internals/attention-gpu.md
      - internals/attention-hopper.md
      - internals/attention-eight-bits.md
      - internals/attention-ampere.md
      - internals/small-caches.md
      - internals/attention-cpu.md
      - internals/context-parallel.md
      - internals/sparse.md
      - internals/jpeg-cuda.md
      - internals/rnn-cuda.md
  - CHANGELOG.md
