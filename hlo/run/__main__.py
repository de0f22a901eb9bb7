from hlo import command
from hlo.run.cli import run

app = command.new_app()
app.command()(run)
command.run(app, "python -m hlo.run")
