import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the whole stack on this machine until the tasks are done. Run it again to resume."""
    from rollstream.cli.foreground import in_foreground

    raise typer.Exit(in_foreground(read_config(config, overrides), [str(config), *(overrides or ())], stay=False))


def up(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the whole stack on this machine, and stay up for producers and trainers."""
    from rollstream.cli.foreground import in_foreground

    raise typer.Exit(in_foreground(read_config(config, overrides), [str(config), *(overrides or ())], stay=True))


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(up)
