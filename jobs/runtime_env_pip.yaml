# For nodes that have only Ray: each node also installs the libraries once (several gigabytes).
working_dir: .
# No other file is uploaded. A plain "/*" would match the root itself.
excludes: ["/[!.]*", "/.?*", "!/gramsld_ray", "!/gramsld_ray/**", "!/jobs", "!/jobs/**", "__pycache__"]
pip: cluster/requirements.txt
config:
  setup_timeout_seconds: 1800
