from hlo import command
from hlo.diff.cli import diff

app = command.new_app()
app.command()(diff)
command.run(app, "python -m hlo.diff")
