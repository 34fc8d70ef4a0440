# Gives series that came by OTLP the labels that a scrape would: victoria-metrics -relabelConfig=THIS_FILE
# The dots match the attributes' names whether or not the receiver has turned them into underscores.
- { action: labelmap, regex: service.name, replacement: job }
- { action: labelmap, regex: service.instance.id, replacement: instance }
- { action: labelmap, regex: k8s.namespace.name, replacement: namespace }
- { action: labelmap, regex: k8s.node.name, replacement: node }
