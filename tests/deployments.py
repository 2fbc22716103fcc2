"""What a scenario's launch starts and is sent, for tests that go below the planner's answers."""

from kvplan.planner.question import ask


def deployment_and_traffic(scenario):
    question = ask(scenario, default_launch=True)
    deployment = question.deploy(question.launched)
    return deployment, question.traffic(deployment)
