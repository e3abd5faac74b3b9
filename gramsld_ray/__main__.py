from gramsld_ray.cli import main

main()
