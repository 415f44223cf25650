"""The `cpullm-ipex` command. Subcommands import lazily, so that --help is fast."""
