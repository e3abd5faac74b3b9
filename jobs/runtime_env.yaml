# Sends this checkout's code with the job. The nodes need the libraries, but not the package.
# Submit from the checkout's root.
working_dir: .
# No other file is uploaded. A plain "/*" would match the root itself.
excludes: ["/[!.]*", "/.?*", "!/gramsld_ray", "!/gramsld_ray/**", "!/jobs", "!/jobs/**", "__pycache__"]
