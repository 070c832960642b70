from recipes.curvature import CurvatureRecipe

if __name__ == "__main__":
    CurvatureRecipe.main()
