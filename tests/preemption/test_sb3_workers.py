from signal import SIGTERM


def test_the_workers_of_a_subproc_vec_env_survive(start):
    job = start("""
        import gymnasium as gym
        from stable_baselines3.common.vec_env import SubprocVecEnv

        envs = SubprocVecEnv([lambda: gym.make("CartPole-v1")] * 2, start_method="fork")
        try:
            with savegame.Checkpointer("run", {"x": {}}) as ckpt:
                envs.reset()
                pause("update")
                envs.step(np.array([0, 1]))
                ckpt.step(1)
        finally:
            envs.close()
            print(savegame.Run("run").latest.step, [worker.exitcode for worker in envs.processes])
    """)
    job.signal_at("update", SIGTERM, group=True)
    assert job.finish(143) == ["1 [0, 0]"]
