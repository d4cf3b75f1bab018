# tools/build_site.py executes the notebooks and passes these settings to Quarto.
project:
  type: website

format:
  html:
    theme: default  # the other themes fetch fonts
    css: styles.css
    toc: true
    html-math-method: mathml
    grid:
      body-width: 900px
      sidebar-width: 280px
      margin-width: 200px

website:
  title: ccnn
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    # `*` does not match `/`. A page that no pattern matches is added to the last section.
    contents:
      - text: Overview
        href: index.ipynb
      - tour.ipynb
      - section: Simulators
        href: simulators/index.ipynb
        contents:
          - simulators/*
          - section: Time stepping
            contents: [simulators/stepping/*]
          - section: Particles
            contents: [simulators/particles/*]
          - section: Grid
            contents: [simulators/grid/*]
          - section: Boundaries
            contents: [simulators/boundaries/*]
          - section: Planar lattice
            contents: [simulators/planar/*]
          - section: Fused steps
            contents: [simulators/fusion/*, simulators/cpu/*, simulators/gpu/*]
      - section: Features
        href: features/index.ipynb
        contents: [features/*]
      - section: Mixture density network
        href: mdn/index.ipynb
        contents:
          - mdn/*
          - section: Fitting
            contents: [mdn/fit/*]
      - section: Cylindrical network
        href: cylindrical/index.ipynb
        contents: [cylindrical/*]
      - section: Metrics
        href: metrics/index.ipynb
        contents:
          - metrics/*
          - section: Kernels
            contents: [metrics/kernel/*]
          - section: ReLU classes
            contents: [metrics/relu/*]
      - section: Calibration and inference
        contents: [inference/calibration*, inference/common_noise*, inference/*]
      - section: Tutorials
        contents: [tutorials/your_own_equation.ipynb, tutorials/*]
      - section: Guide
        contents: [guide/method*, guide/*]
      - section: The papers
        contents: [papers/*]
      - section: Explorers
        contents: [explorers/dispatch.ipynb, explorers/*]
      - reference.qmd
      - section: Supporting packages
        contents:
          - section: Laws
            contents:
              - laws/*
              - section: Numerics
                contents: [laws/numerics/*]
          - section: Equations
            contents: [equations/*]
          - section: Data
            contents: [data/*]
          - section: Training
            contents: [training/*]
          - section: Using networks
            contents: [networks/*]
          - section: Models
            contents: [models/*]
          - section: Games
            contents:
              - games/*
              - section: Solvers
                contents: [games/solvers/*]
              - section: Common noise
                contents: [games/master/*]
              - section: Finitely many players
                contents: [games/finite_player/*]
          - section: Studies
            contents: [studies/*]
          - section: Plots
            contents: [plots/*]
          - section: Utilities
            contents: [utils/*]
