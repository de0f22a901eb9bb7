from hlo import command
from server.cli.serve import serve

app = command.new_app()
app.command()(serve)
command.run(app, "python -m server")
