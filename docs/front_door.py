"""A hook of MkDocs that serves aws_trainium.md as the site's home page."""


def on_files(files, config):
    files.get_file_from_path("aws_trainium.md").dest_uri = "index.html"
    return files
